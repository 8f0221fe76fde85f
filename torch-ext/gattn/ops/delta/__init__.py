"""What turns a delta rule's kernels into ops: checks, the order of the launches, registration and autograd."""
