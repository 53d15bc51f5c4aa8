"""Anchors, ground truth, assigners and the box coder, for a whole batch at once.

Shape letters, for all of `models`: B images, N anchors per image, C classes, T ground-truth boxes in the batch,
K candidate anchors per box, P assigned (box, anchor) pairs. Anchors are ordered by level, row, column and base anchor.
"""
