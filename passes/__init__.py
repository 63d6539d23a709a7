"""The graph passes, in folders by role, and the pipeline that runs them in order."""
