"""How the zoo's data sets read and check files. Reading a table needs no torch."""
