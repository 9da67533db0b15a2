"""The sections of a recipe that have rules of their own."""
