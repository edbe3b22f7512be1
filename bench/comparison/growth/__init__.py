"""bench/growth: what each unit of a load costs, at one size and at ten times that."""
