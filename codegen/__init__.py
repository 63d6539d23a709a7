"""Number formats, the kernel IR and its launch, and the wire codec. Targets are in cpu and gpu."""
