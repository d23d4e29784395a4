"""The models: each is its parameters, and a way to hand them to the kernels."""
