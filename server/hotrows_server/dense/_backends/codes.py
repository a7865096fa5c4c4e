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
    sin = 12
    cos = 13
    add = 14
    subtract = 15
    multiply = 16
    divide = 17
    power = 18
    maximum = 19
    minimum = 20
    equal = 21
    not_equal = 22
    less = 23
    less_equal = 24
    where = 25


class ReduceOp(IntEnum):
    sum = 0
    mean = 1
    max = 2
    min = 3
