"""The stages that do not depend on how a delta rule decays: the scan over chunks and the triangular solve."""
