"""What every back end shares at run time: the device interface, records and the disk cache."""
