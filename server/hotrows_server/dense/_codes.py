"""The kernels' numbers for their ops, as in native/dense/families.h and reductions.h."""

from enum import IntEnum


class MapOp(IntEnum):
    copy = 0
    negative = 1
    absolute = 2
    relu = 3
    sqrt = 4
    exp = 5
    log = 6
    tanh = 7
    sigmoid = 8
    erf = 9
    gelu = 10
    gelu_tanh = 11
    add = 12
    subtract = 13
    multiply = 14
    divide = 15
    power = 16
    maximum = 17
    minimum = 18
    equal = 19
    not_equal = 20
    less = 21
    less_equal = 22
    where = 23


class ReduceOp(IntEnum):
    sum = 0
    mean = 1
    max = 2
    min = 3
