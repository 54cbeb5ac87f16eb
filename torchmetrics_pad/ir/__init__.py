"""The intermediate representation: the expression graph that scores are traced into."""
