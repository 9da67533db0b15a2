"""Ships a processor with an export, once it is shown to do what training did."""
