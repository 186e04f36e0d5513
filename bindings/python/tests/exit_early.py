"""A program for two ranks. Rank 1 exits without closing, which has to count as leaving and not as dying."""

import array
import ctypes

import anyccl

comm = anyccl.connect()
values = array.array("l", [21])
comm.all_reduce(values)
assert values[0] == 42
if comm.rank == 1:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(comm._handle))
else:
    try:
        comm.recv(values, 1)
    except anyccl.PeerLost as error:
        print(error)
