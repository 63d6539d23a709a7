"""One module for each training framework. Each needs its extra, and patches nothing."""
