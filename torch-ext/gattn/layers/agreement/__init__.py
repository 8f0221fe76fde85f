"""Whether gattn's layers agree with the installed transformers. `verdict.py` decides, and the rest is its evidence."""
