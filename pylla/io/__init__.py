"""Format 1 of saved posteriors and GPs. Every key of a saved state is spelled out in this package.

The layers above exchange typed records with it, so renaming one of their attributes, or a field of
a record, cannot change a file. A default for a key that older files lack belongs here too.
"""
