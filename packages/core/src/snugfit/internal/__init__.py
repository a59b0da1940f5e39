"""All that snugfit's own packages may use of core, besides its public names.

They are pinned to core's version. This is no promise to anyone else: a plugin uses `snugfit.plugin`.
"""
