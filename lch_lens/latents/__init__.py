"""A sparse autoencoder (SAE) on its model: what it reads, how it is recognised, and how its latents are edited.

An SAE's *latents* are its features, and its *codes* are their values on some tokens. Its *rows* are the vectors that it
encodes, one for each token: activations, or centroids. To *splice* an SAE in is to write a tensor of the pass as the
decoded codes plus the reconstruction error, so that latents can be edited as the model's own units can.
"""
