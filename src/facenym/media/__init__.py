"""Image, video and camera I/O."""
