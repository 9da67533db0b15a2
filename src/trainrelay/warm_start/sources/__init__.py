"""Where weights come from. Each kind of source has a module with two functions.

`pin` records what the address holds now, and `load` gets that same content in every attempt.
"""
