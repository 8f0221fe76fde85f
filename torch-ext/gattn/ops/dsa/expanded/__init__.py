"""MLA's attention in its expanded form, with keys and values for each head. The layers use it on short sequences."""
