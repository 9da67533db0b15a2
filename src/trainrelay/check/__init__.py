"""`trainrelay check`: a few steps, a resume and the exports, in a store that is thrown away."""
