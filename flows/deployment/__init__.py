"""A recipe's deployments: their forms, their code, and recovery with nobody watching."""
