from jaxel.dual.solve import Solution, solve
from jaxel.runtime.status import Status
