"""Fancy-text tools use these letters for Latin ones, and Unicode's table of look-alikes lacks them."""

# ruff: noqa: RUF001
BORROWED = {
    "a": "ᗩᗅ卂ﾑ丹ค₳ꍏꋬꋫᏗΛΔ∆ДąȺል",
    "b": "ᗷᗸ乃๒฿ꌃꃳᏰБҍЪጌ",
    "c": "ᑕᑢᑖ匚ᄃς₵ꉓꉔፈር",
    "d": "ᗪᕲᗞり๔ꀸ꒯Ꮄ∂ժዕ",
    "e": "ᗴᘿ乇ヨєꍟꏂᏋΣЄҽቿ",
    "f": "ᖴ千ｷ下₣ꎇꊰᎦҒቻ",
    "g": "ᘜᏀムﻮ₲ꁅꍌᎶցኗ",
    "h": "ᕼ卄ん廾ђꃅꁝᏂЊЋዘ",
    "i": "ᓰ丨ﾉ工เꀤ꒐Ꭵጎ",
    "j": "ᒍᒚﾌןꀭ꒻Ꮰנጋ",
    "k": "ᖽҜズ长₭ꀘᏦҟጕ",
    "l": "ᒪㄥﾚᄂ乚꒒Ꮭረ",
    "m": "ᗰᘻ爪ﾶ๓₥ꂵᎷጠ",
    "n": "ᑎᘉ几刀ภ₦ꈤꋊᏁղክ",
    "o": "ᓍᗝㄖの口๏ꂦꄲᎧӨዐ",
    "p": "ᑭᕵ卩ｱק₱ꉣᎮքየ",
    "q": "ᑫᕴゐꆰᎤዒ",
    "r": "ᖇ尺ꋪᏒዪ",
    "s": "ᔕᔑ丂ร₴ꌗꇙᏕነ",
    "t": "ᖶㄒｲ丅Շ₮꓄Ꮦէፕ",
    "u": "ᑌᑘㄩひ凵ยꀎ꒤ᏬЦцሁ",
    "v": "ᐯᐺ√שꃴ꒦Ꮙሀ",
    "w": "ᗯᘺ山ฬ₩ꅏꅐᏇЩщωሠ",
    "x": "᙭乂ﾒאӾꊼꉧጀሸ",
    "y": "ᖻㄚﾘץ¥ꌩꌦᎩሃ",
    "z": "ᘔᗱ乙չꁴፚጊ",
}
LATIN = {shape: letter for letter, shapes in BORROWED.items() for shape in shapes}

# What each letter becomes when the page is turned upside down, and the shapes that occur nowhere else.
UPSIDE_DOWN = str.maketrans(
    "ɐqɔpǝəɟƃᵷɓɥᴉıɾʞꞁןɯudbɹʇnʌʍʎ∀ꓯꓭᗺƆꓛᗡꓷƎꓱℲꓞ⅁פꓨſꓩꓘ⋊˥⅂ꓶWԀꓒᴚꓤ⊥┴ꓕ∩ꓵΛꓥM⅄¡¿˙",
    "abcdeefggghiijkllmnpqrtuvwyAABBCCDDEEFFGGGJJKKLLLMPPRRTTTUUVVWY!?.",
)
TELLTALES = frozenset("ɐɔǝɟƃᵷɥᴉɾʞꞁɯɹʇʌʍʎ∀ꓯꓭᗺƆꓛᗡꓷƎꓱℲꓞ⅁ꓨꓘ⋊˥⅂ꓶꓒᴚꓤ⊥┴ꓕ∩ꓵ⅄")
