"""Whether the adapted model is better than the source, and how to say so.

All of it reads raw predictions and labels. So it is for the images' owner, and nothing in the product acts on it.
"""
