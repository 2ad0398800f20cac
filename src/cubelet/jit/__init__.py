"""From a Python call to a running kernel: arguments, specialisation, devices and arrays."""
