"""One reader a file format. Each gives `Samples`, and leaves their meaning to `load`."""
