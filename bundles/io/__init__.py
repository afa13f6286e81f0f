"""Image and label readers and mask writers, shared by training and inference."""
