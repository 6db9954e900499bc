"""Images, video and audio, with no code for any one architecture.

A multimodal model has three parts. Its *encoders* turn the media into *features*. Its *front end*
embeds the tokens, puts the features in place of the *placeholders* among them, and calls the
*language model*. Each runs as the model's own code, but not as often:

front_end.py   finds the parts, and runs the front end of one request up to the language model
encoding.py    records what the encoders answer, once for all the requests with equal media
pieces.py      divides a call of an encoder into one for each image
batches.py     divides a processor's output for a batch among its rows
packing.py     gives a child's language model the rows that the front ends make
"""
