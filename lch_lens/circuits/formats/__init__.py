"""The files of circuits and graphs: our own, MIB's and Neuronpedia's."""
