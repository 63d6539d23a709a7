"""What a compilation leaves behind, in memory and in a dump folder."""
