"""`fxcast.save` and `fxcast.load`: a model with its codes, as a folder."""
