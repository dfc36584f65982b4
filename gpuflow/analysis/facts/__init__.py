"""What the record says of loaders, copies, devices, host code and the run itself."""
