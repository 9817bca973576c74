"""langcode's own kernels, which are forked from a template, and the supervisor that owns them."""
