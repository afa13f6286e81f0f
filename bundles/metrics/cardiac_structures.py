"""The class names that enable the cardiac measurements and checks."""

LEFT_VENTRICLE = "left ventricle"
RIGHT_VENTRICLE = "right ventricle"
MYOCARDIUM = "myocardium"
CARDIAC_STRUCTURES = (LEFT_VENTRICLE, RIGHT_VENTRICLE, MYOCARDIUM)


def is_ventricle(structure: str) -> bool:
    """Return whether the class name `structure` denotes a ventricular cavity."""
    return structure.endswith("ventricle")
