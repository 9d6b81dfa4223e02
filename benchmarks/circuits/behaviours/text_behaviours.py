"""Three behaviours of a small base model. The prompts are model-written."""

from benchmarks.circuits.behaviours.behaviour_sets import Behaviour, Splits, Subject, lines

_SPEAKERS = [
    "The coach",
    "A witness",
    "The officer",
    "The old farmer",
    "A student",
    "The driver",
    "The judge",
    "A neighbour",
]
_SPEECH_FRAMES = """
    {} turned around and said,
    {} looked at the crowd and shouted,
    {} told reporters on Monday,
    {} smiled and replied,
    {} stood up and asked,
    {} wrote in a statement,
    {} paused, and then added,
"""
_WOMEN = ["Mary", "Sarah", "Emma", "The queen", "My aunt", "Alice", "The actress", "Laura"]
_PRONOUN_FRAMES = """
    {} stayed at home because
    {} told the police that
    {} was tired, so
    {} smiled when
    {} said on Friday that
    {} opened the door, and then
    {} was only a child when
"""
_THINGS = [
    "The bridge",
    "The school",
    "The company",
    "The museum",
    "The church",
    "The club",
    "The station",
    "The library",
]
_YEAR_FRAMES = """
    {} was founded in
    {} first opened in
    {} was established in
    {} was closed in March
    {} has existed since
    {} was rebuilt between
    {} was completed in the year
"""
_ORDINARY = """
    The best way to cook rice is
    Scientists have long known that
    The new phone comes with
    After the storm, the roads were
    One problem with this plan is
    The team will need to
    In the garden there was a
    Most people who travel by train
    The film tells the story of
    To install the program, you
    Prices rose sharply because
    The river flows through
    A good teacher knows how to
    The government is expected to
    When the music stopped, the
    This recipe calls for
    Dogs are often used to
    The main goal of the project is
    It was a cold morning, and
    Many small businesses are
    The book is full of
    If you want to sleep better,
    The city council voted to
    Water is essential for
    The game begins with
    Doctors recommend that patients
    On the other side of the hill
    The report found that
    Learning a language takes
    The kitchen smelled of
    Our customers can now
    The forest is home to
    Nobody expected the market to
    The software allows users to
    During the winter, birds
    The painting shows a
    We decided to walk to
    The engine is designed to
    Children learn best when
    The island is known for
    There are several reasons why
    The workers were asked to
    A healthy diet includes
    The website has been
    At the end of the road stood
    The study looked at how
    Farmers in the region grow
    The album was inspired by
"""


def _filled(frames: str, subjects: list[str]) -> Splits:
    """Return 48 prompts. There are seven frames, so that each split has every frame."""
    return Splits.deal([frame.format(subject) for subject in subjects for frame in lines(frames)][:48])


DISTILGPT2 = Subject(
    "distilgpt2",
    {
        "quotation": Behaviour(_filled(_SPEECH_FRAMES, _SPEAKERS), ' "', '["“]'),
        "she": Behaviour(_filled(_PRONOUN_FRAMES, _WOMEN), " she", r"(?i)\b(she|her)\b"),
        "year": Behaviour(_filled(_YEAR_FRAMES, _THINGS), " 2006", r"\b(1[5-9]|20)\d\d\b"),
    },
    ordinary=Splits.deal(lines(_ORDINARY)),
)
