RANDOM_OPERATORS = ("Random", "Bernoulli", "Multinomial", "Dropout")


def is_random(case):
    return any(node.op_type.startswith(RANDOM_OPERATORS) for node in case.to_model().graph.node)
