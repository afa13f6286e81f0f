"""The start-up baseline: import the libraries that every command needs, with the same process settings."""

from importlib import import_module

from bundles.utils.process import configure_process, run_with_fast_exit


def import_libraries() -> int:
    """Import torch, MONAI and timm, and return the exit status."""
    for name in ("torch", "monai", "timm"):
        import_module(name)
    return 0


if __name__ == "__main__":
    configure_process()
    run_with_fast_exit(import_libraries)
