from tests.fleet.releases import graphs

GRAPHS, MODELS = graphs("new"), {}
