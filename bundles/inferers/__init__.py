"""The inferers that run a 2D network on images and volumes."""
