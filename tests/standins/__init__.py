"""Stand-ins for AMD's and Apple's libraries, under which their source is built for the host.

They test our printing and our drivers' logic. They show nothing about a real GPU or its compiler.
"""
