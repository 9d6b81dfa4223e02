"""Gathering a graph's units into a few groups of like role, which a reader can follow.

The steps are: read each node's role from the graph's tables (`node_roles`), merge like roles (`role_merging`), choose
the edges between the groups (`group_links`), measure the groups and those edges (`group_removal`), and put the evidence
into words (`group_labels`). `group_tables` runs them. Only the measuring needs the model.
`regrouping` does the same for a user's groups, and `graph_route` chooses the routes that the finding describes.
"""
