"""One module per framework. Importing one imports its framework."""
