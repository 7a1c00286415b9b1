"""Writes a program as C, for one stream and with its weights inside.

`lower` leaves only ops that C has, `stages` takes a block of steps through them, `loops` writes each pass, and `files`
puts the header and the source together. `runtime.h` has the vector functions, of which a file gets those that it uses.
"""
