"""The action is what happens to a token that the classifier flags. Each kind of model has a file here.

It is trained on tokens that are flagged by their labels, so it depends on neither the classifier nor the
user's word lists, and stays cached when those change.
"""
