"""Turns a trace into a program that serves every batch up to a size.

A CUDA graph needs fixed shapes. So each size that varies, a `Dim`, gets a fixed capacity, and a
count that is kept on the device. The first `count` entries along it are live, and the rest are
padding. Padding may hold anything, NaN included, in values and in gradients alike, because one
thing stays true in both passes: no live entry is ever computed from padding.

Most functions treat each row by itself, and need nothing. Before one that mixes rows, its rule
fills the padding with what that function ignores. Where the backward pass sums over rows, as for a
weight or anything else that is broadcast, the rule zeroes the padding of the gradient too. Padded
indices lead to padded rows. A function that has no rule is a graph break.

A dim is one of three kinds. The host sends the count of a plain `Dim`, which it has from the
arguments or measures before the replay, and chooses its capacity. A `Selected` is counted on the
device, and has room for its whole mask. A `Joined` is a sum of others, in count and in capacity.

`program` drives the passes, `rules` has the table, and `padder` is what the rules build with.
"""
