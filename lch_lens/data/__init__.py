"""From a user's data to a model and back: files become examples, examples become batches, and centroids become rows.

It also has what a long job over data needs: sharing the work among processes, and locking the job's folder.
"""
