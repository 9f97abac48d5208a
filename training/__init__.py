"""Train adapters. Imports run one way: api > methods > validation > localize > engine > data > config."""
