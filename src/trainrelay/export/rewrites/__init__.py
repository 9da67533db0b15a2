"""Other ways to compute what a model does, for the parts that an exporter cannot write."""
