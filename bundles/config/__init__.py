"""The bundle catalog, and support for the bundles' configs."""
