"""Students: the small models that ship. To add one, write a `Student` and name it in `STUDENTS`."""

from fastlife.students.autoencoder import Autoencoder
from fastlife.students.conditional import ConditionalAutoencoder
from fastlife.students.protocol import Student

STUDENTS: dict[str, type[Student]] = {"autoencoder": Autoencoder, "conditional": ConditionalAutoencoder}

__all__ = ["STUDENTS", "Autoencoder", "ConditionalAutoencoder", "Student"]
