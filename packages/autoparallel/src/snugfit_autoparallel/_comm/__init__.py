"""What travels between ranks: the operators, and the rounds in which ranks agree on each."""
