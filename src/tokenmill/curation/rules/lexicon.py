"""The strings that English words are cut by: exceptions to the peeling rules, and units.

An exception is written as the tuple of the words that it is cut into.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from string import ascii_lowercase

_ASKING = "how there what when where who why"
_MODALS = "could might must should would"
_HOSTS_OF_ENDINGS = {
    "'d|'d 've|'ll|'ll 've": f"i you he she it we they this that these those {_ASKING}",
    "'s": f"he she it this that {_ASKING}",
    "'re": f"you we they these those {_ASKING}",
    "'ve": f"i you we they these those not {_ASKING} {_MODALS}",
    "'m|'m a": "i",
    "n't": "ai are dare has have is was were",
    "n't|n't 've": f"ca did do does had may need ought sha wo {_MODALS}",
}
# Without its apostrophe, a contraction may be another word.
_PLAIN_WORDS = ("hell", "ill", "its", "shed", "shell", "well", "were", "whore")
_CLIPPED = "doin goin havin lovin nothin nuthin ol somethin"
_MAY_BE_CAPITALIZED = "c'm|on can|not gon|na got|ta how|'d|'y let|'s ma'am o'clock"
_ABBREVIATIONS = """
    Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec
    Adm Dr Gen Gov Jr Messrs Mr Mrs Ms Ph.D Prof Rep Rev Sen
    Bros Co co Corp Inc Ltd Mt St a.m p.m e.g E.g E.G i.e I.e I.E vs v.s
    Ak Ala Ariz Ark Calif Colo Conn D.C Del Fla Ga Ia Id Ill Ind Kan Kans Ky La Mass Md Mich Minn
    Miss Mo Mont N.C N.D N.H N.J N.M N.Y Neb Nebr Nev Okla Ore Pa S.C Tenn Va Wash Wis
"""
_OTHERS = r"""
    ' '' 'd 'll 're 's 'S ‘s ‘S 'em 'bout 'nuff 'cause 'Cause 'cos 'Cos 'coz 'Coz 'cuz 'Cuz
    em ll nuff y'|all y|all and/or w/o C++ <space> \n \t \") —
"""
_MOUTHS = ") )) ))) ( (( ((( ] } > / | * 0 3 D O o P p X x"
_FACES = r"""
    :1 :() :o) :') :'( :'-) :'-( ;) ;-) ;D ;-D 8) 8-) 8D 8-D xD XD xDD XDD >:( >:o
    =( =) =[ =] =/ =| =3 =D (: (; (= (-: (-; (-8 (o: ): )-: [: [-: [= ]= <3 <33 <333 </3
    ^_^ ^__^ ^___^ -_- -__- ._. ;_; @_@ >.< >.> <.< v.v v_v V.V V_V ಠ_ಠ ಠ︵ಠ
    (^_^) (-_-) (._.) (>_<) (*_*) (¬_¬) (ಠ_ಠ) ¯\(ツ)/¯ (╯°□°）╯︵┻━┻ ><(((*>
"""
_LENGTHS = "m km dm cm mm м км дм см мм م سم مم"
_UNITS = """
    + % µm nm ha yd in ft g kg mg µg t lb oz m/s km/h kmh mph Pa hPa mbar K M G T
    kb KB mb MB gb GB tb TB US$ C$ A$ нм г кг мг м/с км/ч Па кПа мбар кб Кб КБ мб Мб МБ гб Гб ГБ
    Тб ТБ كم كم² كم³ غرام جرام جم كغ ملغ كوب اكواب
"""


def _contractions() -> Iterator[tuple[str, ...]]:
    for endings, hosts in _HOSTS_OF_ENDINGS.items():
        for host, ending in product(hosts.split(), endings.split("|")):
            yield (host, *ending.split())
            bare = ending.replace("'", "").split()
            if host + "".join(bare) not in _PLAIN_WORDS:
                yield (host, *bare)
    yield from ((word + end,) for word in _CLIPPED.split() for end in ("", "'"))
    yield from (tuple(word.split("|")) for word in _MAY_BE_CAPITALIZED.split())


def exceptions() -> list[tuple[str, ...]]:
    found = [*_contractions()]
    found += [(first.capitalize(), *rest) for first, *rest in found]
    found += [tuple(word.split("|")) for word in _OTHERS.split()]
    found += [(f"{word}.",) for word in _ABBREVIATIONS.split()]
    found += [(f"{letter}.",) for letter in ascii_lowercase + "äöü"]
    found += [(str(hour), half) for hour in range(1, 13) for half in ("am", "pm", "a.m.", "p.m.")]
    found += [("°", scale, ".") for scale in "CFKcfk"]
    found += [(face,) for face in _FACES.split()]
    found += [(eyes + mouth,) for eyes in (":", ":-") for mouth in _MOUTHS.split()]
    pairs = ("oo", "OO", "00", "oO", "Oo", "o0", "0o")
    found += [(nose.join(eyes),) for eyes in pairs for nose in "._"]
    curly = [tuple(w.replace("'", "’") for w in words) for words in found if "'" in "".join(words)]
    return found + curly


def units() -> list[str]:
    """What is peeled off the back of a word after a digit, beside the signs of currencies."""
    powers = [length + power for length in _LENGTHS.split() for power in ("", "²", "³")]
    return powers + _UNITS.split()
