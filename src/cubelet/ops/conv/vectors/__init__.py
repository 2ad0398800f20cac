"""A CPU's convolutions of floats. A cube is one vector, whose lanes are the output's channels.

Tables of offsets say where each place of the window and each tap lies, so no patch is ever copied,
and one kernel serves any rank, stride and dilation.
"""
